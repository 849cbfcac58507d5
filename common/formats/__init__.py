"""Readers and writers of files: images, videos, text and lists."""
