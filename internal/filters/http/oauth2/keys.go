package oauth2

import (
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"golang.org/x/crypto/chacha20poly1305"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/secret"
)

// purpose keeps what was sealed or signed for one use from serving another.
type purpose string

const (
	forNonce    purpose = "nonce"
	forSeed     purpose = "seed"
	forState    purpose = "state"
	forVerifier purpose = "verifier"
	forSession  purpose = "session"
	forAccess   purpose = "access"
	forID       purpose = "id"
	forRefresh  purpose = "refresh"
)

// keyring follows hmac_secret.
type keyring struct {
	secret *secret.Handle[secret.Key]
	// client goes into the keys. Control planes give one secret to every policy, and a session
	// with one provider or client must not pass for a session with another.
	client  string
	derived atomic.Pointer[keys]
}

func compileKeyring(ctx extension.Context, cfg *oauth2v3.OAuth2Config) *keyring {
	credentials := cfg.GetCredentials()
	provider, _, _ := strings.Cut(cfg.GetAuthorizationEndpoint(), "?")
	r := &keyring{client: provider + "?" + credentials.GetClientId()}
	if named := credentials.GetHmacSecret(); named != nil {
		r.secret = useKey(ctx, ctx.Scope.Field("credentials").Field("hmac_secret"), named, func(s compile.Scope, key *secret.Key) {
			if len(key.Bytes()) == 0 {
				s.Fail("an HMAC key cannot have named parts", "give it in generic_secret.secret")
			}
		})
	}
	return r
}

func (r *keyring) load() (*keys, error) {
	source, ok := r.secret.Load()
	if !ok {
		return nil, fmt.Errorf("hmac_secret %q has no value", r.secret.Name())
	}
	k := r.derived.Load()
	if k != nil && k.source == source {
		return k, nil
	}
	// An update that was being read while this filter was compiled has not been vetted.
	if len(source.Bytes()) == 0 {
		return nil, fmt.Errorf("hmac_secret %q has named parts", r.secret.Name())
	}
	material, err := hkdf.Key(sha256.New, source.Bytes(), nil, "sendling oauth2 "+r.client, chacha20poly1305.KeySize+sha256.Size)
	if err != nil {
		return nil, err
	}
	// Any client can have things sealed, so random nonces need more room than AES-GCM gives them.
	aead, err := chacha20poly1305.NewX(material[:chacha20poly1305.KeySize])
	if err != nil {
		return nil, err
	}
	k = &keys{source: source, aead: aead, signing: material[chacha20poly1305.KeySize:]}
	r.derived.Store(k)
	return k, nil
}

// keys are what one value of hmac_secret gives.
type keys struct {
	source  *secret.Key
	aead    cipher.AEAD
	signing []byte
}

// seal encrypts text, which then opens only for the same purpose and holder.
func (k *keys) seal(use purpose, holder, text string) string {
	nonce := make([]byte, k.aead.NonceSize(), k.aead.NonceSize()+len(text)+k.aead.Overhead())
	_, _ = rand.Read(nonce) // It never fails.
	return base64.RawURLEncoding.EncodeToString(k.aead.Seal(nonce, nonce, []byte(text), []byte(string(use)+" "+holder)))
}

func (k *keys) open(use purpose, holder, sealed string) (string, bool) {
	data, err := base64.RawURLEncoding.DecodeString(sealed)
	if err != nil || len(data) < k.aead.NonceSize() {
		return "", false
	}
	nonce, encrypted := data[:k.aead.NonceSize()], data[k.aead.NonceSize():]
	text, err := k.aead.Open(encrypted[:0], nonce, encrypted, []byte(string(use)+" "+holder))
	return string(text), err == nil
}

// sealTimed is for a cookie whose end must not be left to the browser.
func (k *keys) sealTimed(use purpose, text string, life time.Duration) string {
	return k.seal(use, "", deadline(life)+" "+text)
}

func (k *keys) openTimed(use purpose, sealed string) (string, bool) {
	timed, ok := k.open(use, "", sealed)
	end, text, _ := strings.Cut(timed, " ")
	return text, ok && isAhead(end)
}

func (k *keys) sign(use purpose, parts ...string) string {
	signed := append([]byte(use), 0)
	for _, part := range parts {
		signed = append(binary.AppendUvarint(signed, uint64(len(part))), part...)
	}
	mac := hmac.New(sha256.New, k.signing)
	mac.Write(signed)
	return base64.RawURLEncoding.EncodeToString(mac.Sum(nil))
}

// verifier returns one flow's PKCE code verifier.
func (k *keys) verifier(seed, flowID string) string { return k.sign(forVerifier, seed, flowID) }

// deadline returns the end of a life that starts now, in Unix seconds.
func deadline(life time.Duration) string { return strconv.FormatInt(time.Now().Add(life).Unix(), 10) }

func isAhead(deadline string) bool {
	end, err := strconv.ParseInt(deadline, 10, 64)
	return err == nil && time.Now().Unix() < end
}

// useKey returns a key whose present value and later ones are held to check.
func useKey(ctx extension.Context, s compile.Scope, named *tlsv3.SdsSecretConfig, check func(compile.Scope, *secret.Key)) *secret.Handle[secret.Key] {
	handle := ctx.Secrets.Key(s, named)
	handle.Vet(s, check)
	if key, ok := handle.Load(); ok {
		check(s, key)
	}
	return handle
}
