package main

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/sendling/sendling/cmd/sendling/internal/meshmode"
)

// addCompletion needs root's other commands to be there. The scripts ask the binary at each
// press of the tab key, so they hold no list of commands or flags.
func addCompletion(root *cobra.Command) {
	root.CompletionOptions.DisableDefaultCmd = true
	for _, cmd := range append([]*cobra.Command{root}, root.Commands()...) {
		for flag, values := range flagChoices() {
			// The error says that this command has no such flag.
			_ = cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp))
		}
	}
	root.AddCommand(&cobra.Command{
		Use:   "completion bash|zsh|fish",
		Short: "Print a shell's completion script",
		Example: `  source <(sendling completion bash)    # needs the package bash-completion
  source <(sendling completion zsh)     # after compinit
  sendling completion fish | source`,
		ValidArgs: []string{"bash", "zsh", "fish"},
		RunE: func(_ *cobra.Command, args []string) error {
			if len(args) == 1 {
				switch args[0] {
				case "bash":
					return root.GenBashCompletionV2(os.Stdout, true)
				case "zsh":
					return root.GenZshCompletion(os.Stdout)
				case "fish":
					return root.GenFishCompletion(os.Stdout, true)
				}
			}
			return errors.New("name one shell: bash, zsh or fish")
		},
	})
}

// flagChoices has the flags that take one of a few words.
func flagChoices() map[string][]string {
	return map[string][]string{
		"log-level":      {"trace", "debug", "info", "warning", "error", "critical", "off"},
		"mode":           {"serve", "validate", "init_only"},
		"drain-strategy": {"gradual", "immediate"},
		"role":           {string(meshmode.Ztunnel), string(meshmode.Gateway), string(meshmode.Waypoint)},
	}
}
