# Cython translates each module once. The C compiler then builds it for every instruction set, as
# <module>_<set>, and mdnreg/_core/__init__.py picks one set at import. The slowest to compile come
# first, so that a parallel build ends evenly.
modules = ['mixture1d', 'copula', 'mdn', 'fixed_kernel', 'mixture_nd', 'mdn_descent', 'kde']

cc = meson.get_compiler('c')
cython = [py, '-m', 'cython']
checks = get_option('bounds_checks') ? 'True' : 'False'
# With python.allow_limited_api, the stable ABI lets one wheel serve every later Python.
extension = {'limited_api': '3.15', 'install': true, 'subdir': 'mdnreg/_core'}
# meson-python copies the modules without running `meson install`, so the linker must strip them.
if not get_option('debug') and not get_option('bounds_checks')
  extension += {'link_args': cc.get_supported_link_arguments('-Wl,--strip-all')}
endif

if cc.get_id() == 'msvc'
  warning('MSVC has no vector types, so this build will be slow. Set CC=clang-cl.')
  common_flags = []
  vector_flags = {'avx2': ['/arch:AVX2'], 'avx512': ['/arch:AVX512']}
elif cc.get_id() == 'clang-cl'
  common_flags = ['/clang:-fno-math-errno']
  vector_flags = {
    'avx2': ['/arch:AVX2'],
    'avx512': ['/arch:AVX512', '/clang:-mprefer-vector-width=512'],
  }
else
  # Without the first two, loops with a comparison or a square root stay scalar. Neither changes a
  # result, as fast-math would. A loop that still holds a call stays scalar too, hence the third.
  common_flags = cc.get_supported_arguments(
    '-fno-trapping-math', '-fno-math-errno', '-finline-limit=4000',
    '--param=vect-max-version-for-alias-checks=40',
  )
  avx2 = ['-mavx2', '-mfma']
  vector_flags = {
    'avx2': avx2,
    'avx512': avx2 + ['-mavx512f', '-mavx512dq', '-mavx512vl', '-mprefer-vector-width=512'],
  }
endif

# GCC unrolls a short loop over the 16 lanes before it looks for vectors, and then often finds none.
# It must also never stop inlining the elementary functions because their caller has grown.
lane_modules = ['mixture1d', 'mixture_nd', 'copula']
lane_flags = cc.get_id() != 'gcc' ? [] : [
  '--param=max-completely-peel-times=8', '--param=early-inlining-insns=80',
  '-fno-loop-unroll-and-jam',
]
# The loops over a batch are a few vectors long, so their overhead is significant.
tuning = {'mdn_descent': cc.get_supported_arguments('-funroll-loops')}
foreach module : lane_modules
  tuning += {module: lane_flags}
endforeach

builds = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  all_builds = builds + vector_flags
  builds = {}
  foreach name : get_option('instruction_sets')
    builds += {name: all_builds[name]}
  endforeach
endif

# The width of a vector register, and the number of registers in a panel of simd/products.pxd.
registers = {
  'baseline': ['-DVECTOR_BYTES=16', '-DPANEL=2'],
  'avx2': ['-DVECTOR_BYTES=32', '-DPANEL=2'],
  'avx512': ['-DVECTOR_BYTES=64', '-DPANEL=4'],
}

# One copy of Cython's memoryview code serves every module.
runtime = custom_target(
  output: 'runtime.c',
  command: cython + ['--generate-shared', '@OUTPUT@'],
)
py.extension_module('runtime', runtime, kwargs: extension)

foreach module : modules + ['cpu']
  source = custom_target(
    input: module + '.pyx',
    output: module + '.c',
    depfile: module + '.c.dep',
    command: cython + [
      '-3', '--depfile', '--module-name', 'mdnreg._core.' + module,
      '--shared', 'mdnreg._core.runtime', '-I', meson.current_source_dir(),
      '-X', f'boundscheck=@checks@,wraparound=False,cdivision=True,initializedcheck=False',
      # The core's objects are never introspected or pickled, and that code is slow to compile.
      '-X', 'binding=False,auto_pickle=False',
      # Module variables are constant after import, and so is every object that threads share.
      '-X', 'freethreading_compatible=True',
      '@INPUT@', '-o', '@OUTPUT@',
    ],
  )
  if module == 'cpu'
    py.extension_module(module, source, kwargs: extension)
    continue
  endif
  foreach name, flags : builds
    py.extension_module(
      f'@module@_@name@', source,
      c_args: [
        common_flags, flags, registers[name], tuning.get(module, []),
        f'-DPyInit_@module@=PyInit_@module@_@name@',
      ],
      kwargs: extension,
    )
  endforeach
endforeach
