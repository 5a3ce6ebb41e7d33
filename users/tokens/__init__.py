"""API tokens and jobs' tokens: issuing, verifying and revoking them. The database holds only a token's digest."""
