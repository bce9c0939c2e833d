"""Adapters for transformers' Trainer."""
