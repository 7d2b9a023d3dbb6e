//go:build amd64 || arm64

package team

// pause lets a sibling hardware thread have the core for a moment.
func pause()
