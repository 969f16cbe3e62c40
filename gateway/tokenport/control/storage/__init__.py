"""Where the state that gateways share, and that outlives them, is kept."""
