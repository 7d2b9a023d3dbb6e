package topology

import (
	"io"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/nearmem/nearmem/internal/units"
)

// files reads the kernel's small text files. Any of them may be missing, so an
// unreadable or malformed one is reported as absent.
type files struct{ fsys fs.FS }

// maxFile bounds a read. A host with thousands of mounts stays far below it.
const maxFile = 16 * units.MiB

// head returns up to limit bytes of a file, trimmed.
func (f files) head(name string, limit int64) (string, bool) {
	file, err := f.fsys.Open(name)
	if err != nil {
		return "", false
	}
	defer file.Close()
	b, err := io.ReadAll(io.LimitReader(file, limit))
	return strings.Trim(string(b), " \t\r\n\x00"), err == nil
}

func (f files) text(name string) string {
	s, _ := f.head(name, maxFile)
	return s
}

func (f files) number(name string) (int64, bool) {
	n, err := strconv.ParseInt(f.text(name), 10, 64)
	return n, err == nil
}

// count returns a file's number, or 0 if it has none or a negative one.
func (f files) count(name string) int64 {
	if n, ok := f.number(name); ok && n > 0 {
		return n
	}
	return 0
}

// set returns the first of the named files in dir that holds a set. The
// kernel's naming tells masks from lists.
func (f files) set(dir string, names ...string) (Set, bool) {
	for _, name := range names {
		text, ok := f.head(dir+"/"+name, maxFile)
		if !ok {
			continue
		}
		parse := ParseSet
		if strings.HasSuffix(name, "map") || strings.HasSuffix(name, "_siblings") || slices.Contains(maskFiles, name) {
			parse = parseMask
		}
		if s, err := parse(text); err == nil {
			return s, true
		}
	}
	return Set{}, false
}

var maskFiles = []string{"core_cpus", "package_cpus", "local_cpus"}

// numbered returns each N for which dir has an entry named prefix+N+suffix.
func (f files) numbered(dir, prefix, suffix string) []int {
	entries, _ := fs.ReadDir(f.fsys, dir) // What was listed before an error still counts.
	var ids []int
	for _, e := range entries {
		digits, ok1 := strings.CutPrefix(e.Name(), prefix)
		digits, ok2 := strings.CutSuffix(digits, suffix)
		if id, err := strconv.ParseUint(digits, 10, 31); ok1 && ok2 && err == nil {
			ids = append(ids, int(id))
		}
	}
	slices.Sort(ids)
	return ids
}

// ids is numbered for CPUs and nodes.
func (f files) ids(dir, prefix string) Set {
	return SetOf(slices.DeleteFunc(f.numbered(dir, prefix, ""), func(id int) bool { return id > maxID })...)
}

// field returns the value on the first line of text that is named key, in the
// formats of meminfo, status and memory.stat.
func field(text, key string) (string, bool) {
	for line := range strings.Lines(text) {
		before, after, ok := strings.Cut(line, key)
		if ok && (before == "" || strings.HasPrefix(before, "Node ") && strings.HasSuffix(before, " ")) &&
			after != "" && strings.Contains(": \t", after[:1]) {
			return strings.Trim(after, ": \t\r\n"), true
		}
	}
	return "", false
}

// sizeField returns a field's size in bytes, or -1.
func sizeField(text, key string) int64 {
	value, _ := field(text, key)
	n, err := units.Parse(value)
	if err != nil || n > 1<<52 { // Small enough for a sum over all nodes.
		return -1
	}
	return n
}
