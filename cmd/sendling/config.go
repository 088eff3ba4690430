package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/document"
)

func newConfigCommand() *cobra.Command {
	var path string
	printCmd := &cobra.Command{
		Use:   "print -c FILE",
		Short: "Print the Envoy bootstrap that a short file compiles to",
		Long:  "Prints the Envoy bootstrap that a short file compiles to. It names secrets, and reads none.",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return printBootstrap(path) },
	}
	printCmd.Flags().StringVarP(&path, "config-path", "c", "", "the short `file`")
	cmd := &cobra.Command{Use: "config", Short: "Inspect a short file", Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(printCmd)
	return cmd
}

func printBootstrap(path string) error {
	if path == "" {
		return errors.New("no file is given; name a short file with -c")
	}
	bootstrap, err := config.Read(config.Source{Path: path})
	if err != nil {
		return err
	}
	if err := bootstrap.Err(); err != nil {
		return err
	}
	if !bootstrap.IsShortFile() {
		return fmt.Errorf("%s is a bootstrap already; /config_dump on the admin port shows one without its secrets", path)
	}
	for _, warning := range bootstrap.Warnings() {
		fmt.Fprintln(os.Stderr, "warning:", warning)
	}
	text, err := document.EncodeYAML(bootstrap.Proto())
	if err == nil {
		_, err = os.Stdout.Write(text)
	}
	return err
}
