"""Speed and calibration, compared with reference implementations. Not part of the tests."""
