"""The service that loads stock filters for users without privilege."""
