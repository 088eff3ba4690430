package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/sendling/sendling/bench/internal/load"
)

// arrangement starts the entrants of a scenario. The caller stops them, after an error too.
type arrangement func(context.Context, *rig, *lineup) error

// proxied is HTTP proxies that inject the token.
func proxied(params parameters, peers ...product) arrangement {
	return func(ctx context.Context, r *rig, l *lineup) error {
		if params.HTTP2Upstream {
			params.BackendPort = r.backends.GRPC
		}
		for _, c := range r.among(peers...) {
			if err := l.enter(r, c).launch(ctx, r, "http", params); err != nil {
				return err
			}
		}
		return nil
	}
}

// manyTokens is twenty times what Sendling's cache holds, so each has left it before it comes again.
const manyTokens = 2000

// authenticated is HTTP/2 proxies that also require a JWT. The clients take turns with some tokens.
func authenticated(tokenCount int) arrangement {
	return func(ctx context.Context, r *rig, l *lineup) error {
		r.progress.show("signing tokens")
		tokens, err := r.keys.bearerTokens(tokenCount + 1)
		if err != nil {
			return err
		}
		if err := proxied(parameters{ALPN: "h2", JWT: true}, haproxy)(ctx, r, l); err != nil {
			return err
		}
		missigned := tokens[0][:strings.LastIndex(tokens[0], ".")] + tokens[1][strings.LastIndex(tokens[1], "."):]
		for _, e := range *l {
			e.target.Authorization = load.Always(missigned)
			if err := try(load.HTTP2(1), e.target); !errors.Is(err, load.StatusError("401")) {
				return e.blame(errors.Join(errors.New("a token with another's signature did not get 401"), err))
			}
			e.target.Authorization = inTurn(tokens[1:])
		}
		return nil
	}
}

func inTurn(values []string) func() string {
	var taken atomic.Int64
	return func() string { return values[int(taken.Add(1))%len(values)] }
}

// relayed is TCP proxies. The clients send the token themselves.
func relayed(params parameters, peers ...product) arrangement {
	return func(ctx context.Context, r *rig, l *lineup) error {
		for _, c := range r.among(peers...) {
			e := l.enter(r, c)
			e.target.Authorization = load.Always(r.backends.authorization())
			if err := e.launch(ctx, r, "tcp", params); err != nil {
				return err
			}
		}
		return nil
	}
}

// tunnelled is both ends of tunnels over mutual TLS.
func tunnelled(params parameters, peers ...product) arrangement {
	return func(ctx context.Context, r *rig, l *lineup) error {
		for _, c := range r.among(peers...) {
			e, far, near := l.enter(r, c), params, params
			e.target.Authorization = load.Always(r.backends.authorization())
			if err := freePorts(&far.Port); err != nil {
				return err
			}
			near.PeerPort = far.Port
			if err := e.launch(ctx, r, "terminator", far); err != nil {
				return err
			}
			if err := e.launch(ctx, r, "tcp", near); err != nil {
				return err
			}
		}
		return nil
	}
}

// intercepted is each binary as an egress proxy, with and without scrubbing.
func intercepted(ctx context.Context, r *rig, l *lineup) error {
	for _, c := range r.among() {
		scrubbing := l.enter(r, c)
		for _, e := range []*entrant{scrubbing, l.enterBaseline(r, scrubbing, "without scrubbing")} {
			if err := e.launch(ctx, r, "egress", parameters{AllowEcho: e != scrubbing}); err != nil {
				return err
			}
			e.target.Through, e.target.Address, e.target.TLS = e.target.Address, loopback(r.backends.TLS), r.keys.client
			echo := e.target
			echo.Path, echo.Reply = load.Always("/echo"), []byte(r.backends.authorization())
			var want error
			if e == scrubbing {
				want = load.ErrWrongBody
			}
			if err := try(load.HTTP1, echo); !errors.Is(err, want) {
				return e.blame(errors.Join(fmt.Errorf("an echo of the token is not as allow_echo: %t should leave it", e != scrubbing), err))
			}
		}
	}
	return nil
}
