"""Response arrays in MATLAB, HDF5, netCDF and NumPy files, and Brain-Score assemblies."""
