"""The places where rules are enforced. base.py has their interface."""
