"""The stubbed engines on a stand-in GPU whose work takes time, during which the host is free."""
