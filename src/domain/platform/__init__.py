"""What an adapter declares about itself and its devices."""
