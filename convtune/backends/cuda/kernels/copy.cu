// One copy that pads, crops, samples and reorders. It writes every element of its target, zeros
// included, so nothing needs to be filled first. copies.py explains the fields.

// Workspaces are never cleared, so a flag is raised by a value that is unlikely to be there. A flag
// that is raised by chance costs only time.
constexpr unsigned RAISED = 0x7E57AB1E;

struct Steps {
  long long start, cell, phase;

  __device__ long long at(long long cells, long long phases) const {
    return start + cells * cell + phases * phase;
  }
};

struct Axis {
  long long extent, phases, size;
  Steps place, source, target;
};

// Each thread writes `run` neighbouring elements, which lie along one of the axes. In a copy of
// bytes, those that exist get the bits `toggle` inverted, and the others are `fill`.
struct Walk {
  long long threads, run, run_axis, run_size, run_place, run_source, toggle, fill;
  Axis axes[5];
};

template <int N>
__device__ inline void copy_runs(
    Stored* target, const Stored* source, unsigned* flag, const Walk& walk) {
  EACH(thread, walk.threads) {
    long long rest = thread, from = 0, to = 0, first = 0;
    bool inside = true;
#pragma unroll
    for (int number = 0; number < 5; number++) {
      const Axis& axis = walk.axes[number];
      long long cell = 0, phase = 0;
      if (axis.extent > 1) cell = rest % axis.extent, rest /= axis.extent;
      if (axis.phases > 1) phase = cell % axis.phases, cell /= axis.phases;
      from += axis.source.at(cell, phase), to += axis.target.at(cell, phase);
      const long long place = axis.place.at(cell, phase);
      if (number == walk.run_axis) first = place;
      else inside &= place >= 0 && place < axis.size;
    }
    Pack<Stored, N> pack;
    for (int i = 0; i < N; i++) {
      const long long place = first + i * walk.run_place;
      const bool exists = inside && place >= 0 && place < walk.run_size;
      pack.at[i] = exists ? source[from + i * walk.run_source] : Stored(Real(0));
      unsigned char& byte = reinterpret_cast<unsigned char&>(pack.at[i]);
      if (sizeof(Stored) == 1) byte = exists ? byte ^ walk.toggle : walk.fill;
      if (flag && !isfinite(Real(pack.at[i]))) *flag = RAISED;
    }
    *reinterpret_cast<Pack<Stored, N>*>(target + to) = pack;
  }
}

// Raises `flag`, unless that is null, if a value is not finite.
extern "C" __global__ void copy(
    Stored* target, const Stored* source, unsigned* flag, const Walk walk) {
  if (walk.run == 1) copy_runs<1>(target, source, flag, walk);
  else if (walk.run == LANES) copy_runs<LANES>(target, source, flag, walk);
  else copy_runs<LANES / 2>(target, source, flag, walk);
}
