"""What any API needs: the socket, keys, request bodies and errors."""
