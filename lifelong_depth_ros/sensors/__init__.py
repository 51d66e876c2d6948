"""Messages to arrays and geometry, shared by live topics and bags."""
