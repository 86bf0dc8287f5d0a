"""Forward models: linear maps, ODEs, PDEs and simulators."""
