"""Whose data was read, and whom to notify?"""
