package topology

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/nearmem/nearmem/internal/units"
)

// A cacheEntry is one of a CPU's cache/index folders.
type cacheEntry struct {
	index, level int
	typ          CacheType
}

// cacheEntries are what has been read so far of each CPU, or said of it by others.
type cacheEntries map[int][]cacheEntry

func (known cacheEntries) has(cpu int, c Cache) bool {
	return slices.ContainsFunc(known[cpu], func(e cacheEntry) bool { return e.level == c.Level && e.typ == c.Type })
}

// readCaches reads each cache instance once, through the first CPU that has it.
func (p *prober) readCaches() {
	type unshared struct {
		Cache
		cpu, index int
	}
	var unlisted []unshared
	known := cacheEntries{}
	for cpu := range p.CPUs.All() {
		indexes := p.numbered(cpuDir(cpu)+"/cache", "index", "")
		// Sharers number a cache alike unless one of them lacks another cache.
		// If a known cache turns up under a new number, read every entry.
		for pass, trust := 0, true; pass == 0 || pass == 1 && !trust; pass++ {
			for _, i := range indexes {
				if pass == 0 && slices.ContainsFunc(known[cpu], func(e cacheEntry) bool { return e.index == i }) {
					continue
				}
				switch c, ok := p.readCache(cpu, i); {
				case !ok:
					p.warn("some caches have no level or type; leaving them out")
				case known.has(cpu, c):
					trust = false
				case c.CPUs.Has(cpu):
					p.addCache(known, c, i)
				default: // A later sharer may yet list it.
					unlisted = append(unlisted, unshared{c, cpu, i})
				}
			}
		}
	}
	for _, c := range unlisted {
		if !known.has(c.cpu, c.Cache) {
			p.warn("some caches do not list their own CPU; taking them as private to its core")
			core, _ := p.set(cpuDir(c.cpu)+"/topology", "thread_siblings_list", "thread_siblings")
			c.CPUs = core.Union(SetOf(c.cpu))
			p.addCache(known, c.Cache, c.index)
		}
	}
}

// addCache records a cache for those of its CPUs that have none like it yet.
func (p *prober) addCache(known cacheEntries, c Cache, index int) {
	var sharers []int
	for cpu := range c.CPUs.Intersect(p.CPUs).All() {
		if known.has(cpu, c) {
			p.warn("L%d caches overlap; each CPU stays with the first that lists it", c.Level)
			continue
		}
		sharers, known[cpu] = append(sharers, cpu), append(known[cpu], cacheEntry{index, c.Level, c.Type})
	}
	// What one sharer leaves out, another may say.
	for i := 1; i < len(sharers) && (c.Size == 0 || c.Line == 0); i *= 2 {
		if other, ok := p.readCache(sharers[i], index); ok && other.Level == c.Level && other.Type == c.Type {
			c.Size, c.Line = cmp.Or(c.Size, other.Size), cmp.Or(c.Line, other.Line)
		}
	}
	c.CPUs = SetOf(sharers...)
	p.Caches = append(p.Caches, c)
}

func (p *prober) readCache(cpu, index int) (Cache, bool) {
	dir := cpuDir(cpu) + "/cache/index" + strconv.Itoa(index)
	level := p.count(dir + "/level")
	c := Cache{Level: int(level), Type: CacheType(strings.ToLower(p.text(dir + "/type")))}
	if level < 1 || level > 8 || c.Type != DataCache && c.Type != InstructionCache && c.Type != UnifiedCache {
		return Cache{}, false
	}
	if size, err := units.Parse(p.text(dir + "/size")); err == nil && size < 1<<40 {
		c.Size = size
	}
	if line := p.count(dir + "/coherency_line_size"); units.PowerOfTwo(line) && line <= 4096 {
		c.Line = int(line)
	} else if line != 0 {
		p.warn("a cache line of %d bytes is not credible; treating it as unknown", line)
	}
	// Where a kernel's mask and list disagree, the mask has been right.
	c.CPUs, _ = p.set(dir, "shared_cpu_map", "shared_cpu_list")
	return c, true
}
