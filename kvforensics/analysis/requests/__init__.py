"""What happened to one request? Its outcome, block table, context and slots."""
