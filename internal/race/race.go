//go:build race

// Package race tells whether the race detector is on.
package race

// Enabled reports whether the program was built with -race.
const Enabled = true
