"""Values that are added to an experience after its write."""
