// A plan's workspace, and the operands that it is run on.
#pragma once

#include "base/output.h"
#include "base/plan.h"

struct Operands {
    const Element *first, *second;
    Output result;
};

// Hands out consecutive buffers of a workspace. With null memory, it only adds up their sizes.
struct Arena {
    // More than any machine has. Larger sizes are clamped to this, so that sums cannot overflow.
    static constexpr Index MOST_BYTES = Index(1) << 61;

    char* memory;
    Index used = 0;
    // Lists of structs go to a thread's own stack instead, while that has room.
    char* stack = nullptr;
    Index room = 0;

    template <class Item = Real>
    Item* take(Index count, Index copies = 1) {
        Item* place = memory ? reinterpret_cast<Item*>(memory + used) : nullptr;
        Index bytes = min<__int128>(__int128(count) * copies * sizeof(Item), MOST_BYTES);
        used = min(used + round_up(bytes, 64), MOST_BYTES);
        if (!std::is_class_v<Item> || !stack || bytes > room) return place;
        room -= round_up(bytes, 64);
        return reinterpret_cast<Item*>(stack + room);
    }
};
