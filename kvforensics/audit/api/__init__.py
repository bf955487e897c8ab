"""The engines' HTTP APIs: their endpoints and schema, and content to send them."""
