//go:build linux && cgo

// Bench runs nearmem beside its peers, interleaved, and prints one table.
//
//	go run . [-shared DIR] [SECTION]...
//
// It needs Debian's libjemalloc-dev, libmimalloc-dev, libgoogle-perftools-dev
// and hwloc-nox, and about 8 GiB of memory.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"runtime/pprof"
	"slices"
	"text/tabwriter"
	"time"
)

var (
	shared  = flag.String("shared", "../../shared", "the `folder` with traces/ and machines/")
	profile = flag.String("cpuprofile", "", "write a CPU profile to this `file`")
	table   = tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
)

type section struct {
	name string
	run  func()
}

var sections = []section{
	{"pairs", pairs}, {"churn", churn}, {"handoff", handoff}, {"scale", scale}, {"traces", replayTraces}, {"pack", packTraces},
	{"ready", ready}, {"load", load}, {"team", barriers}, {"probe", probe}, {"llama", llama},
}

func main() {
	log.SetFlags(0)
	flag.Parse()
	for _, name := range flag.Args() {
		if !slices.ContainsFunc(sections, func(s section) bool { return s.name == name }) {
			log.Fatalf("bench: unknown section %q", name)
		}
	}
	if *profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}
	fmt.Fprintln(table, "work\tmedians\tratio\ttarget")
	for _, s := range sections {
		if flag.NArg() == 0 || slices.Contains(flag.Args(), s.name) {
			log.Println("running", s.name)
			s.run()
		}
	}
	check(table.Flush())
}

func check(err error) {
	if err != nil {
		log.Fatal("bench: ", err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// A runner measures one contender once.
type runner struct {
	name string
	run  func() float64
}

// race gives each runner a warm-up, lets them take turns, and returns their medians.
func race(rounds int, runners ...runner) map[string]float64 {
	samples := map[string][]float64{}
	for round := range rounds + 1 {
		for _, r := range runners {
			if v := r.run(); round > 0 {
				samples[r.name] = append(samples[r.name], v)
			}
		}
	}
	medians := map[string]float64{}
	for name, s := range samples {
		slices.Sort(s)
		medians[name] = s[len(s)/2]
	}
	return medians
}

func nanoseconds(f func()) float64 {
	start := time.Now()
	f()
	return float64(time.Since(start))
}

// figures formats the named medians.
func figures(m map[string]float64, unit string, names ...string) (text string) {
	for _, name := range names {
		text += fmt.Sprintf(", %s %.1f", name, m[name])
	}
	return text[2:] + " " + unit
}

func atMost(work, medians string, ratio, limit float64) {
	row(work, medians, ratio, "<=", limit, ratio <= limit)
}

func atLeast(work, medians string, ratio, limit float64) {
	row(work, medians, ratio, ">=", limit, ratio >= limit)
}

func row(work, medians string, ratio float64, relation string, limit float64, met bool) {
	fmt.Fprintf(table, "%s\t%s\t%.3f\t%s %v %s\n", work, medians, ratio, relation, limit, map[bool]string{true: "met", false: "MISSED"}[met])
}

func note(work, medians string) { fmt.Fprintf(table, "%s\t%s\t\t\n", work, medians) }
