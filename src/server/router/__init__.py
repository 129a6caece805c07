"""`hexinfer route`: one address in front of prefill and decode servers. It never imports torch."""
