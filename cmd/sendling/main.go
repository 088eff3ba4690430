// Sendling is a proxy that holds credentials so that workloads need not.
package main

import (
	"fmt"
	"os"
	"runtime"

	"github.com/sendling/sendling/cmd/sendling/internal/footprint"
)

func main() {
	stopManaging := footprint.Manage(os.Getenv("GOGC"))
	// Linking the mutex profile turns on the sampling of allocations, which no page shows.
	runtime.MemProfileRate = 0
	root := newServeCommand()
	root.SetArgs(normaliseArgs(root.Flags(), os.Args[1:]))
	root.AddCommand(newDemoCommand(), newConfigCommand(), newRunCommand(), newExplainCommand(), newSDSCommand(), newMeshCommand())
	addCompletion(root)
	root.SilenceUsage, root.SilenceErrors = true, true
	err := root.Execute()
	if stopManaging(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
