"""The fix for ale_py, which is imported only after it."""
