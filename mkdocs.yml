site_name: jaxbip
strict: true
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            merge_init_into_class: true
            docstring_options: { warnings: false }
nav:
  - Getting started: index.md
  - Choosing: choosing.md
  - Problems: problems.md
  - ODEs: odes.md
  - Fields and PDEs: fields.md
  - Several data sets: several-data-sets.md
  - Populations: populations.md
  - Random problems: random-problems.md
  - State-space models: state-space.md
  - Sketches: sketches.md
  - Emulators: emulators.md
  - Inference: inference.md
  - Hierarchical problems: hierarchical.md
  - Distances: distances.md
  - Error bounds and N: errors.md
  - Batch experiments: experiments.md
  - Writing your own: extending.md
  - Mathematics: mathematics.md
  - API: api.md
  - Benchmarks: benchmarks.md
  - Limits: limits.md
  - Architecture: development.md
