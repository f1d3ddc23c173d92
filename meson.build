project(
  'mdnreg', 'c',
  meson_version: '>=1.13',
  # Cython cannot use the limited API on free-threaded Python, and this option cannot depend on the
  # interpreter. So it is off, and the builds of distributable wheels turn it on where they can.
  default_options: ['buildtype=release', 'python.allow_limited_api=false'],
)

py = import('python').find_installation(pure: false)

subdir('src/_core')

# install_subdir takes no patterns, so each package's bytecode cache is excluded by name.
packages = [
  '',
  '_core',
  '_data',
  '_data/dask',
  '_data/table',
  '_gmcm',
  '_gmcm/constraints',
  '_gmcm/fitting',
  '_gmcm/missingness',
  '_gmcm/regularized',
  '_margins',
  '_mdn',
  '_mdn/adaptive',
  '_mdn/adaptive/warm_start',
  '_mdn/fixed',
  '_mdn/screening',
  '_optimize',
  '_persistence',
  '_utils',
  'distributions',
  'metrics',
  'plot',
]
caches = []
foreach package : packages
  caches += package / '__pycache__'
endforeach
install_subdir(
  'src/mdnreg',
  install_dir: py.get_install_dir(), install_tag: 'python-runtime', exclude_directories: caches,
)
