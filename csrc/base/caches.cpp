#include "base/caches.h"

#include <cstdio>

#if defined _WIN32
#include <windows.h>
#elif defined __APPLE__
#include <sys/sysctl.h>
#endif

namespace {

// Returns the bytes of the first core's cache for data at a level, or 0 if the system does not say.
Index size_at(int level);

#if defined _WIN32
Index size_at(int level) {
    static SYSTEM_LOGICAL_PROCESSOR_INFORMATION parts[1024];  // enough for a group of 64 cores
    DWORD bytes = sizeof parts;
    if (!GetLogicalProcessorInformation(parts, &bytes)) return 0;
    for (const auto* part = parts; part < parts + bytes / sizeof *parts; part++)
        if (part->Relationship == RelationCache && part->Cache.Level == level &&
            part->Cache.Type != CacheInstruction)
            return part->Cache.Size;
    return 0;
}
#elif defined __APPLE__
Index setting(const char* name) {
    Index value = 0;  // a 32-bit setting fills its low half
    size_t bytes = sizeof value;
    return sysctlbyname(name, &value, &bytes, nullptr, 0) ? 0 : value;
}

// On Apple's own chips, the cores of a cluster share L2, and there is no L3.
Index size_at(int level) {
    if (level == 1) return setting("hw.l1dcachesize");
    const Index sharers = setting("hw.perflevel0.cpusperl2");
    if (sharers > 2) return setting("hw.perflevel0.l2cachesize") / (level == 2 ? sharers : 1);
    return setting(level == 2 ? "hw.l2cachesize" : "hw.l3cachesize");
}
#else
// Returns the number with which one of Linux's files about a cache begins, or 0.
Index attribute(int cache, const char* name) {
    char path[80];
    std::snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/%s", cache, name);
    std::FILE* file = std::fopen(path, "r");
    if (!file) return 0;
    int number;
    if (std::fscanf(file, "%d", &number) != 1) number = 0;
    return std::fclose(file), number;
}

// The cache for data is listed before the one for instructions.
Index size_at(int level) {
    for (int cache = 0; Index found = attribute(cache, "level"); cache++)
        if (found == level) return attribute(cache, "size") * 1024;
    return 0;
}
#endif

Caches measure() {
    constexpr Index MIB = 1 << 20;
    const Index second = size_at(2), third = size_at(3);
    const Index core = second ? min(2 * second, max(second, MIB)) : MIB;
    // Other cores use the last level too. The limits keep a virtual machine's odd report harmless.
    return {max(size_at(1), MIB / 32), std::clamp(core, MIB / 2, 4 * MIB),
            third ? std::clamp(third / 2, 4 * MIB, 32 * MIB) : 16 * MIB};
}

}  // namespace

const Caches CACHES = measure();
