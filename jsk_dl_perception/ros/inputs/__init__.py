"""Subscriptions to cameras."""
