package controlplane

import (
	"context"
	"errors"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
)

// STS is the configuration of the sts_service call credential.
type STS = corev3.GrpcService_GoogleGrpc_CallCredentials_StsService

// Exchanger runs token exchanges. It is handed in because the sources of secrets build on this package.
type Exchanger interface {
	// Compile checks cfg, and starts nothing. Logs and statistics call the token name. Each call
	// of open shares the token with the others that are open.
	Compile(s compile.Scope, name string, cfg *STS) (open func() Exchanged)
}

// Exchanged is a token that is kept fresh until Close.
type Exchanged interface {
	// Token waits for the outcome of the first exchange, and for no later one.
	Token(ctx context.Context) (string, error)
	// Refused asks for another token in place of this one.
	Refused(token string)
	State() compile.CredentialState
	// Watch calls changed, which must not block, after each change of the token.
	Watch(changed func()) (stop func())
	Close()
}

func (d *Dialer) compileSTS(s compile.Scope, statPrefix string, cfg *STS) (token callToken, ok bool) {
	if d.opts.Exchanger == nil {
		s.Fail("tokens cannot be exchanged here", "use "+fileBasedMetadata)
		return token, false
	}
	name := statPrefix + ".sts_service"
	return callToken{key: authorization, prefix: "Bearer ", from: source{name: name}, exchange: d.opts.Exchanger.Compile(s, name, cfg)}, true
}

// exchanged returns t's token. Its session holds the exchange open, so that a call finds the token there.
func (t callToken) exchanged(ctx context.Context) (string, error) {
	exchange := t.exchange()
	defer exchange.Close()
	token, err := exchange.Token(ctx)
	if err == nil && !isPrintable(token) {
		return "", errors.New("the exchanged token has a character that is not printable ASCII")
	}
	return token, err
}

// refused renews t's token, if it is one that can be renewed.
func (t callToken) refused(token string) {
	if t.exchange != nil {
		exchange := t.exchange()
		defer exchange.Close()
		exchange.Refused(token)
	}
}

// followExchange holds f's exchange open until ctx ends.
func (d *Dialer) followExchange(ctx context.Context, f *followed) {
	exchange := f.exchange()
	f.inspect = exchange.State
	stop := exchange.Watch(f.announce)
	end := func() {
		stop()
		exchange.Close()
	}
	if !d.spawn(func() { <-ctx.Done(); end() }) {
		end()
	}
}
