package topology

import (
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
)

// A cgroup is this process's place in the hierarchy of one controller.
type cgroup struct {
	v2   bool
	dirs []string // its own folder, then each visible ancestor
}

// A mount is a cgroup file system.
type mount struct {
	root, point string // which cgroup is mounted, and where
	kind        string
	options     []string
}

// mounts lists the cgroup file systems, from mountinfo or else from
// proc/mounts, which does not say which cgroup is at a mount's root.
func (p *prober) mounts() []mount {
	var mounts []mount
	add := func(root, point, kind, options string) {
		if kind == "cgroup" || kind == "cgroup2" || kind == "cpuset" {
			point = strings.TrimPrefix(path.Clean(unescape(point)), "/")
			mounts = slices.DeleteFunc(mounts, func(m mount) bool { return m.point == point }) // This one hides it.
			mounts = append(mounts, mount{unescape(root), point, kind, strings.Split(options, ",")})
		}
	}
	for line := range strings.Lines(p.text("proc/self/mountinfo")) {
		left, right, _ := strings.Cut(line, " - ")
		if l, r := strings.Fields(left), strings.Fields(right); len(l) >= 5 && len(r) >= 2 {
			add(l[3], l[4], r[0], r[len(r)-1])
		}
	}
	if mounts == nil {
		for line := range strings.Lines(p.text("proc/mounts")) {
			if f := strings.Fields(line); len(f) >= 4 {
				add("/", f[1], f[2], f[3])
			}
		}
	}
	return mounts
}

// unescape undoes the octal escapes of mount tables.
func unescape(s string) string {
	if !strings.Contains(s, `\`) {
		return s
	}
	return strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace(s)
}

// cgroupOf finds the hierarchy that holds a controller. On a hybrid system that
// is version 1 wherever version 1 mounts it.
func (p *prober) cgroupOf(controller string, mounts []mount, membership string) cgroup {
	own := slices.DeleteFunc(slices.Clone(mounts), func(m mount) bool {
		return m.kind != controller && (m.kind != "cgroup" || !slices.Contains(m.options, controller))
	})
	g := cgroup{v2: len(own) == 0}
	if g.v2 {
		own = slices.DeleteFunc(slices.Clone(mounts), func(m mount) bool { return m.kind != "cgroup2" })
	}
	name := ""
	for line := range strings.Lines(membership) {
		f := strings.SplitN(strings.TrimRight(line, "\r\n"), ":", 3)
		if len(f) == 3 && (g.v2 && f[1] == "" || !g.v2 && slices.Contains(strings.Split(f[1], ","), controller)) {
			name = f[2]
		}
	}
	if name == "" && controller == "cpuset" {
		name = p.text("proc/self/cpuset")
	}
	if name == "" || len(name) > 4096 || len(own) == 0 {
		return g
	}
	// Of several mounts, the one that shows the most ancestors is best.
	for _, m := range own {
		if dirs := p.cgroupDirs(m, name); len(dirs) > len(g.dirs) {
			g.dirs = dirs
		}
	}
	if g.dirs == nil {
		last := own[len(own)-1]
		p.warn("this process's cgroup lies outside its mount; using the limits at /%s", last.point)
		g.dirs = []string{last.point}
	}
	return g
}

// cgroupDirs returns the folders of the named cgroup and its ancestors under a
// mount, or nil if the mount does not show it.
func (p *prober) cgroupDirs(m mount, name string) []string {
	below, ok := strings.CutPrefix(name+"/", strings.TrimSuffix(m.root, "/")+"/")
	dir := path.Join(m.point, below)
	if up := strings.Count(m.root, "/.."); !ok && up > 0 && len(m.root) == 3*up && !strings.Contains(name, "/..") {
		// The mount starts above this cgroup namespace, which hides the names
		// in between. Only the list of processes can tell the folders apart.
		pid, _ := field(p.text("proc/self/status"), "Pid")
		candidates, _ := fs.Glob(p.fsys, m.point+strings.Repeat("/*", up)) // A bad pattern matches nothing.
		for _, c := range candidates {
			if slices.Contains(strings.Fields(p.text(path.Join(c, name, "cgroup.procs"))), pid) {
				dir, ok = path.Join(c, name), true
			}
		}
	}
	if !ok || slices.Contains(strings.Split(below, "/"), "..") {
		return nil
	}
	dirs := []string{dir}
	for len(dir) > len(m.point) && dir != path.Dir(dir) {
		dir = path.Dir(dir)
		dirs = append(dirs, dir)
	}
	return dirs
}

// status returns a set from proc/self/status.
func (p *prober) status(key string) Set {
	value, _ := field(p.text("proc/self/status"), key)
	s, _ := ParseSet(value) // A malformed list restricts nothing.
	return s
}

func (p *prober) readLimits() {
	mounts, membership := p.mounts(), p.text("proc/self/cgroup")

	cpuset := p.cgroupOf("cpuset", mounts, membership)
	p.AllowedCPUs = p.narrow("CPUs", p.CPUs, p.CPUs, p.cpuset(cpuset, "cpus"), p.affinity)
	p.AllowedNodes = p.nodesWhere(func(Node) bool { return true })
	p.AllowedNodes = p.narrow("nodes", p.AllowedNodes, p.MemoryNodes(), p.cpuset(cpuset, "mems"), p.status("Mems_allowed_list"), p.boundNodes())

	cpu := p.cgroupOf("cpu", mounts, membership)
	for _, dir := range cpu.dirs {
		if q := p.quota(dir, cpu.v2); q > 0 && (p.CPUQuota == 0 || q < p.CPUQuota) {
			p.CPUQuota = q
		}
	}

	memory := p.cgroupOf("memory", mounts, membership)
	p.MemoryLimit, _ = p.cgroupMemory(memory)
	f := p.files
	p.memory = func(m *Machine) Memory { return f.readMemory(m, memory) }
}

// narrow intersects all with each limit that is given and leaves something useful.
func (p *prober) narrow(what string, all, useful Set, limits ...Set) Set {
	for _, limit := range limits {
		if s := all.Intersect(limit); !s.Intersect(useful).Empty() {
			all = s
		} else if !limit.Empty() {
			p.warn("the process is confined to %s %v, none of which is usable; ignoring that", what, limit)
		}
	}
	return all
}

// cpuset returns the "cpus" or "mems" of the nearest cgroup that sets them.
func (p *prober) cpuset(g cgroup, what string) Set {
	for _, dir := range g.dirs {
		// Version 2's name, then version 1's with and without its prefix.
		for _, name := range []string{"cpuset." + what + ".effective", "cpuset." + what, what, "cpuset.effective_" + what} {
			if s, _ := p.set(dir, name); !s.Empty() {
				return s
			}
		}
	}
	return Set{}
}

// boundNodes returns the nodes of an inherited binding policy, as set by
// numactl --membind. The first mapping is the executable's, which has no policy
// of its own, and the file can be read where get_mempolicy is denied.
func (p *prober) boundNodes() Set {
	line, _ := p.head("proc/self/numa_maps", 256)
	if f := strings.Fields(line); len(f) >= 2 && strings.HasPrefix(f[1], "bind") {
		_, list, _ := strings.Cut(f[1], ":")
		s, _ := ParseSet(list) // A malformed list restricts nothing.
		return s
	}
	return Set{}
}

// quota returns the CPUs' worth of time that one cgroup allows, or 0.
func (p *prober) quota(dir string, v2 bool) float64 {
	var quota, period int64
	if v2 {
		q, per, _ := strings.Cut(p.text(dir+"/cpu.max"), " ")
		quota, _ = strconv.ParseInt(q, 10, 64) // "max" gives 0.
		period, _ = strconv.ParseInt(per, 10, 64)
	} else {
		quota, period = p.count(dir+"/cpu.cfs_quota_us"), p.count(dir+"/cpu.cfs_period_us")
	}
	if quota <= 0 || period <= 0 {
		return 0
	}
	return float64(quota) / float64(period)
}
