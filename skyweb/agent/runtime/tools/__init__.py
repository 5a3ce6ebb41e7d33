"""The tools that SkyPilot's machines have: conda, uv and the Ray templates. `files` holds what runs inside jobs."""
