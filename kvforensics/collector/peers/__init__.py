"""Lets a decode node's collector ask the prefill nodes' collectors what each KV transfer carried."""
