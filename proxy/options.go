package proxy

import (
	"io"
	"log/slog"
)

// Option gives a proxy something of the world around it. Without options it logs
// nothing, and sees no environment variables.
type Option func(*options)

type options struct {
	log            *slog.Logger
	stdout, stderr io.Writer
	lookupEnv      func(name string) (string, bool)
}

func newOptions(list []Option) options {
	o := options{
		log:       slog.New(slog.DiscardHandler),
		stdout:    io.Discard,
		stderr:    io.Discard,
		lookupEnv: func(string) (string, bool) { return "", false },
	}
	for _, option := range list {
		option(&o)
	}
	return o
}

// WithLogger receives the proxy's own log.
func WithLogger(log *slog.Logger) Option {
	return func(o *options) { o.log = log }
}

// WithOutput receives the access logs that the configuration sends to standard output and error.
func WithOutput(stdout, stderr io.Writer) Option {
	return func(o *options) { o.stdout, o.stderr = stdout, stderr }
}

// WithEnvironment answers the configuration's references to variables. Pass [os.LookupEnv]
// for those of the process.
func WithEnvironment(lookup func(name string) (string, bool)) Option {
	return func(o *options) { o.lookupEnv = lookup }
}
