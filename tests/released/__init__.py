"""What each release made public, and the test that it is all still there."""
