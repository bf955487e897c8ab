"""What a server offers over HTTP, and how a request of the audit is put to it."""
