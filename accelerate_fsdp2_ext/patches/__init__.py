"""The only code that knows the private names of accelerate and Trainer."""
