"""The policies, and the plan that they make together."""
