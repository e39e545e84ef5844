// The estimate of the tiled loops: what they spend around a kernel's own arithmetic.
#pragma once

#include "base/cost.h"
#include "conv/tiled/blocking.h"

// What a kernel says of its own work on a whole task.
struct KernelWork {
    double sums;           // seconds on one thread
    double planes;         // of a packed panel
    double packing_moves;  // that pack all taps of one vector of the filter
    bool source_in_place, target_in_place;  // they are used where they lie, without a copy
    bool transforms = false;                // the filter is packed into spectra
};

// Amounts of data are in vectors of channels. Depthwise work counts as one group, which has the
// source channels of one of the task's groups and the target channels of all.
class TiledWork {
  public:
    const Blocking& cut;
    const Plan& plan;
    const bool sums_filter;
    const double tiles, positions, taps, groups;
    const double sources;         // numbers that each result of one tap sums
    const double targets, width;  // vectors in a group, and in a block
    const double blocks;          // in a group
    const double sharers;         // threads that divide a group's blocks
    const double read;            // vectors of the source at one position
    const double pairs;           // vectors in one tap of the filter

    PLANNING TiledWork(const Blocking& cut, Index block_parts)
        : cut(cut), plan(cut.plan), sums_filter(plan.pass == BACKWARD_FILTER), tiles(plan.tiles()),
          positions(volume(plan.target_shape())), taps(plan.taps()),
          groups(cut.depthwise ? 1 : cut.groups),
          sources(ceil_div(plan.source_channels(), cut.sharing)), targets(cut.vectors),
          width(cut.width / LANES), blocks(cut.depthwise ? cut.groups : cut.blocks),
          sharers(cut.depthwise ? blocks : block_parts),
          read(cut.depthwise ? targets : groups * std::ceil(sources / LANES)),
          pairs(groups * sources * targets) {}

    // Each scalar that is loaded serves a block's vectors, in loops of `run` steps.
    double multiplying(double products, double run) const {
        return products * cost::MULTIPLY * (1 + (2 + 1 / run) / width);
    }

    PLANNING double seconds(const KernelWork& kernel) const {
        double work = kernel.sums + copying(kernel) + packing(kernel) + streaming(kernel);
        if (plan.channel_parts > 1 && groups == 1) {  // some threads may have a vector more
            work *= sharers * std::ceil(targets / sharers) / targets;
            if (cut.depthwise && plan.channels_last) work *= 1.1;  // each prefetches all channels
        }
        const double parts = sums_filter ? min<double>(plan.position_parts, tiles) : tiles;
        const int rounds = plan.whole_filter && packings() ? 2 : 1;
        return cost::shared(work, groups * sharers * parts, plan.threads(), rounds);
    }

  private:
    // What is left of the time to fetch data, if that goes on during the products.
    static double beside(double fetching, double products) {
        return max(fetching / 4, fetching - products * 0.75);
    }

    double packings() const {
        if (!plan.whole_filter) return tiles;
        return sums_filter ? plan.position_parts : !plan.frozen;
    }

    bool fetches_ahead() const {
        const bool fits = volume(plan.tile) * max(read, targets) * LANES <= cached();
        return plan.channels_last && plan.groups == 1 && !sums_filter && fits;
    }

    // Packing the filter, and reading it again for each tile.
    double packing(const KernelWork& kernel) const {
        const double times = packings(), bytes = kernel.planes * pairs * VECTOR_BYTES;
        double seconds = times * (kernel.packing_moves * pairs * cost::MOVE +
                                  cost::streaming(plan.filter_size() * sizeof(Element)));
        if (!plan.whole_filter) return seconds;
        const double spilling = cost::streaming(bytes);
        const double rereading = (tiles + (times > 0)) * spilling * (kernel.transforms ? 0.2 : 0.7);
        seconds += sums_filter ? rereading : beside(rereading, kernel.sums);
        // In a network the spectra come from memory, and have too few products to hide that.
        if (plan.frozen && plan.channels_last && kernel.transforms) seconds += spilling;
        if (times == 0) return seconds;
        if (kernel.transforms) seconds += times * spilling * 0.4;
        // What the shared cache cannot hold goes out to memory, and comes back.
        seconds += 2 * cost::streaming(bytes - CACHES.shared);
        // Each thread fetches what the others have packed.
        return seconds + (plan.position_parts > 1) * plan.position_parts * bytes * cost::STREAM;
    }

    double streaming(const KernelWork& kernel) const {
        const double seconds = cost::streaming(plan.activations() * sizeof(Element));
        if (!fetches_ahead()) return seconds;
        const double exposed = min(1.0, plan.position_parts / tiles);  // each thread's first tile
        return exposed * seconds + beside((1 - exposed) * seconds, kernel.sums);
    }

    // The positions of the source that one tile reads, with its halo.
    double patch() const {
        Box source = plan.source_of(plan.tile_at(0));
        for (int axis = 0; axis < AXES && plan.transposed(); axis++)
            source.size[axis] = min(source.size[axis], plan.output[axis]);
        return source.positions();
    }

    // Copying each tile's source into a patch, and its results out of a buffer.
    double copying(const KernelWork& kernel) const {
        const double tile = volume(plan.tile), readers = cut.depthwise ? 1 : sharers;
        const double patches = positions / tile * readers, written = positions * groups * targets;
        const double copied = kernel.source_in_place ? 0 : patches * patch();
        const double vectors = copied * read + (kernel.target_in_place ? 0 : written);
        double seconds = vectors * cost::MOVE;
        if (!plan.channels_last) seconds *= cut.depthwise ? 2 : 1.5;  // vectors are transposed
        else if (groups == 1 && sources < LANES && !cut.depthwise && !kernel.transforms)
            seconds -= copied * (1 - sources / LANES) * cost::MOVE;  // rows are copied whole
        else seconds += copied * groups * cost::STEP;
        // A block takes a short run from each position, which prefetches badly.
        if (plan.channels_last && blocks > 1 && !fetches_ahead())
            seconds += cost::streaming(written * VECTOR_BYTES) * (cut.depthwise ? 2 : 1);
        if (cut.depthwise) return seconds;
        // Each block reads the patch again, except what a stride steps over.
        const double touched = min(patch(), tile * taps) * read / groups * VECTOR_BYTES;
        return seconds + patches * groups * blocks * cost::streaming(touched);
    }
};
