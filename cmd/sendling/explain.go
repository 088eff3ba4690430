package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/explain"
	"github.com/sendling/sendling/internal/filters"
	"github.com/sendling/sendling/proxy"
)

// The exit statuses of explain, other than 0.
const (
	explainRefused  = 1
	explainNoAnswer = 2
)

func newExplainCommand() *cobra.Command {
	var path string
	var question explain.Question
	cmd := &cobra.Command{
		Use:   "explain -c FILE METHOD URL",
		Short: "Say what a configuration would do with a request",
		Long: `Prints the rule or route, credential, certificate and CA that a request would get, or why it
would be refused. It sends nothing, and needs no secret. It exits with 0 if the request is allowed,
1 if it is refused, and 2 after an error or if the file alone does not decide.`,
		Example: "  sendling explain -c egress.yaml GET https://api.github.com/repos/acme/site",
		Run: func(_ *cobra.Command, args []string) {
			if len(args) != 2 {
				exitUnexplained(errors.New("a method and a URL are needed; write it like: sendling explain -c FILE GET https://api.example.com/"))
			}
			question.Method, question.URL = args[0], args[1]
			answer, err := ask(path, question)
			if err != nil {
				exitUnexplained(err)
			}
			fmt.Print(answer)
			os.Exit(map[explain.Verdict]int{explain.Refused: explainRefused, explain.Undecided: explainNoAnswer}[answer.Verdict])
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&path, "config-path", "c", "", "a short `file`, or an Envoy bootstrap")
	flags.StringVar(&question.Caller, "caller", "", "the `name` of one of the file's callers, or that in the client's certificate")
	flags.StringArrayVarP(&question.Headers, "header", "H", nil, "a `header` of the request, as 'name: value'")
	flags.StringVar(&question.Listener, "listener", "", "the `name` of the listener that takes the request")
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		exitUnexplained(err)
		return nil
	})
	return cmd
}

// exitUnexplained keeps an error from passing for a refusal.
func exitUnexplained(err error) {
	fmt.Fprintln(os.Stderr, err)
	os.Exit(explainNoAnswer)
}

func ask(path string, question explain.Question) (*explain.Answer, error) {
	if path == "" {
		return nil, errors.New("no file is given; name one with -c")
	}
	bootstrap, err := config.Read(config.Source{Path: path})
	if err != nil {
		return nil, err
	}
	cfg := explain.Config{
		Bootstrap: proto.CloneOf(bootstrap.Proto()), Short: bootstrap.IsShortFile(), Locate: bootstrap.Locate, Registry: filters.Registry(),
		LookupEnv: func(name string) (string, bool) {
			if value := os.Getenv(name); value != "" {
				return value, true
			}
			return explain.StandIn, true
		},
	}
	if err := explain.ReplaceSecrets(bootstrap.Proto()); err != nil {
		return nil, err
	}
	if err := proxy.Validate(bootstrap, proxy.WithEnvironment(cfg.LookupEnv)); err != nil {
		return nil, err
	}
	return explain.Explain(cfg, question)
}
