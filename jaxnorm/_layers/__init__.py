"""What the frameworks' layers share."""
