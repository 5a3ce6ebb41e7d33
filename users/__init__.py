"""Who may do what: accounts, workspaces, tokens, secrets, sign-in, the audit log and the admin policy."""
