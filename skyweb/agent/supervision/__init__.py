"""The supervisors, which run jobs and outlive the agent, and the agent's side of them."""
