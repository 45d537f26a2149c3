"""What producers, consumers and admins share: their fronts, their requests and downloads."""
