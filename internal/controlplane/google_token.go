package controlplane

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	credentialv3 "github.com/envoyproxy/go-control-plane/envoy/config/grpc_credential/v3"
	"google.golang.org/grpc/metadata"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/tokentext"
)

// callToken is a call credential: metadata that is read for each call.
type callToken struct {
	key, prefix string
	from        source
	// exchange, if set, gives the token, and from only names it.
	exchange func() Exchanged
}

func (t callToken) read(ctx context.Context) (string, error) {
	if t.exchange != nil {
		return t.exchanged(ctx)
	}
	return readToken(t.from)
}

func (d *Dialer) compileCallCredentials(s compile.Scope, cfg *corev3.GrpcService_GoogleGrpc, fixed metadata.MD) (tokens []callToken) {
	for i, credential := range cfg.GetCallCredentials() {
		at := s.Field("call_credentials").Index(i)
		token, ok := d.compileCallToken(at, cfg.GetStatPrefix(), credential)
		if !ok {
			continue
		}
		if credential.GetFromPlugin() != nil && cfg.GetCredentialsFactoryName() != fileBasedMetadata {
			at.Warn("this is sent, but Envoy would send it only with credentials_factory_name: " + fileBasedMetadata)
		}
		if len(fixed[token.key]) > 0 || slices.ContainsFunc(tokens, func(t callToken) bool { return t.key == token.key }) {
			at.Failf("keep one of them", "another call credential, or initial_metadata, sets %s too", token.key)
		}
		switch _, err := readToken(token.from); {
		case err == nil || token.exchange != nil:
		case token.from.isFile:
			// Whatever keeps the file fresh may start after the proxy.
			at.Warn(err.Error() + "; no stream is opened until it holds a token")
		default:
			at.Fail(err.Error(), "give the token alone, as text on one line")
		}
		tokens = append(tokens, token)
	}
	return tokens
}

func (d *Dialer) compileCallToken(s compile.Scope, statPrefix string, cfg *corev3.GrpcService_GoogleGrpc_CallCredentials) (token callToken, ok bool) {
	switch specifier := cfg.GetCredentialSpecifier().(type) {
	case *corev3.GrpcService_GoogleGrpc_CallCredentials_AccessToken:
		return callToken{key: authorization, prefix: "Bearer ", from: source{name: "access_token", data: []byte(specifier.AccessToken)}}, true
	case *corev3.GrpcService_GoogleGrpc_CallCredentials_FromPlugin:
		return compilePlugin(s.Field("from_plugin"), specifier.FromPlugin)
	case *corev3.GrpcService_GoogleGrpc_CallCredentials_StsService_:
		return d.compileSTS(s.Field("sts_service"), statPrefix, specifier.StsService)
	}
	// The walk has refused any other kind.
	return token, false
}

func compilePlugin(s compile.Scope, plugin *corev3.GrpcService_GoogleGrpc_CallCredentials_MetadataCredentialsFromPlugin) (token callToken, ok bool) {
	if plugin.GetName() != fileBasedMetadata {
		s.Field("name").Failf("write "+fileBasedMetadata, "plugin %q is not supported", plugin.GetName())
		return token, false
	}
	cfg, at := new(credentialv3.FileBasedMetadataConfig), s.Field("typed_config")
	if !compile.Unpack(at, plugin.GetTypedConfig(), cfg) {
		return token, false
	}
	token = callToken{
		key:    compileMetadataKey(at.Field("header_key"), cmp.Or(cfg.GetHeaderKey(), authorization)),
		prefix: cfg.GetHeaderPrefix(),
		from:   compileSource(at, "secret_data", cfg.GetSecretData()),
	}
	checkGRPCKey(at.Field("header_key"), token.key)
	if !isPrintable(token.prefix) || strings.HasPrefix(token.prefix, " ") {
		at.Field("header_prefix").Fail("it cannot start a header's value", "write printable ASCII, with no space in front")
	}
	return token, true
}

func readToken(from source) (string, error) {
	data, err := from.read()
	if err != nil {
		return "", err
	}
	switch token := tokentext.Trim(data); {
	case token == "":
		return "", fmt.Errorf("%s is empty", from.name)
	case !isPrintable(token):
		return "", fmt.Errorf("%s has a line break, or another character that is not printable ASCII", from.name)
	default:
		return token, nil
	}
}

var grpcKey = regexp.MustCompile(`^[0-9a-z_.-]*$`)

// checkGRPCKey refuses what grpc-go would fail on, or leave out.
func checkGRPCKey(s compile.Scope, key string) {
	if !grpcKey.MatchString(key) {
		s.Failf("use letters, digits, hyphens, underscores and dots", "%q is not a valid key for google_grpc", key)
	} else if key == "user-agent" || strings.HasPrefix(key, "grpc-") {
		s.Failf("choose another key; the channel argument grpc.primary_user_agent sets the user agent", "gRPC reserves %s", key)
	}
}

func isPrintable(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' })
}
