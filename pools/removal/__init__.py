"""What is lost when workers or a pool are removed, and where a lost volume may come back."""
