"""What sparsecal relies on in transformers, beyond the names that it exports at its top level.

Each assumption has a test in tests/transformers_facts/, to fail when a new release breaks it. Since
transformers is slow to import, all files but `loading.py` do so only when they need it.
"""
