"""What is lost when workers or a pool are removed."""
