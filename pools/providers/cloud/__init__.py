"""What all cloud providers share: cached prices, offers, spot placement and the boot script."""
