"""What people should hear about their data before they spend an evening on it. Nothing here changes a row."""
